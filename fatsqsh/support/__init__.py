"""What any program needs: errors, processes, threads, units and masking."""
