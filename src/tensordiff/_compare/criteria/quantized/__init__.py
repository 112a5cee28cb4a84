"""--dequantize: whether a quantized weight was made from its source, by its scheme."""
