"""Slurm and pyxis: builder jobs, job steps and job states."""
