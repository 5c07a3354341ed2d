"""If, Loop and Scan. Each is traced where its shapes allow, and otherwise driven from the host."""
