"""What the operating system does to a process: cores, forks, signals, memory and paths."""
