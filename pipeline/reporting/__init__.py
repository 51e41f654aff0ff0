"""What people read and look at: tables, plots, pictures and progress."""
