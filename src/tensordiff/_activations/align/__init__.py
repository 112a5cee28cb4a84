"""--align: pairs two runs by content and order, whatever their names and layouts."""
