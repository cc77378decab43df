"""The table that the examples share: a CSV file that you name, or scikit-learn's tumour data."""

import argparse

import pandas as pd
from sklearn.datasets import load_breast_cancer


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("csv", nargs="?", help="a file whose column `target` holds two classes")
    return parser


def load(csv):
    if csv is None:
        X, is_benign = load_breast_cancer(return_X_y=True, as_frame=True)
        return X.filter(like="worst"), 1 - is_benign
    X = pd.read_csv(csv)
    if "target" not in X or X["target"].nunique() != 2:
        raise SystemExit(f"{csv} needs a column named `target` that holds two classes.")
    return X.drop(columns="target"), X["target"]
