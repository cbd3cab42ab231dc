"""Labelled images: the embedded digits, image files, NumPy files and TensorFlow Datasets."""

from advjax.data.class_folders import folder
from advjax.data.dataset import Dataset
from advjax.data.embedded_digits import digits
from advjax.data.labels_csv import csv
from advjax.data.npy_files import npy
from advjax.data.npz_file import npz
from advjax.data.tfds_load import tfds

__all__ = ["Dataset", "csv", "digits", "folder", "npy", "npz", "tfds"]
