"""The standard's quantisation operators, and the integer arithmetic behind every quantised one."""
