"""What runs in a job's own container: above all, the install of a job that fell back."""
