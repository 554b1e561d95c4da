"""Kernels: functions that every backend executes, their primitives, and the backends."""
