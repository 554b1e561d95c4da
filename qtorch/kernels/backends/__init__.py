"""How steps execute: eagerly, as a fused CPU kernel, or as a CUDA graph."""
