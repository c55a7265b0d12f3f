from harness.data import dataset
from harness.rules.benchmarks import load_benchmark


def read_dataset(name):
    return dataset.read_dataset(name, load_benchmark("llama2-70b"))
