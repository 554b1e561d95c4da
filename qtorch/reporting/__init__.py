"""Output: TensorBoard, the console, plots and animations."""
