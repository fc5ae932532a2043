"""Convert files to passages: parse them, split them and caption their images."""
