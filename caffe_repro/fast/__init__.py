"""Speed applied from outside: precision, memory layout and fused patterns."""
