"""Defences that change the image before the model sees it. All are known to be broken."""
