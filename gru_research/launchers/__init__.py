"""Where the jobs of a sweep run: in this process, in a pool of workers, or on a Slurm cluster."""
