import pytest
import torch

from workload_files import CLASSES, pixels, save_pictures, save_resnet


@pytest.fixture
def resnet(project):
    """In ./resnet, beside the data set "pictures". A quarter of the labels are its second choice, and some its last."""
    model = save_resnet()
    with torch.no_grad():
        order = model(pixels()).logits.argsort(1, descending=True)
    save_pictures([int(row[1 if i % 4 == 0 else CLASSES - 1 if i % 10 == 1 else 0]) for i, row in enumerate(order)])
    return model
