"""Where bytes lie: local files, URLs and archives; and the files that we write."""
