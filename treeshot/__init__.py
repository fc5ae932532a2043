"""Show a vision-language model the right solved examples. The Python API is `treeshot.api`."""
