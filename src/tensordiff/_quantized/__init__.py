"""--dequantize: one short file for each scheme. `dequantize.py` lists them."""
