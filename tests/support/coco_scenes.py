"""Made-up scenes, with the features of TFDS's own COCO builder."""

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.object_detection import coco

import shardwright
from tests.support import tfds_builders


def scenes(has_panoptic):
    for number in range(16):
        random = np.random.default_rng(number)
        image, ids = np.zeros((2, 60, 90, 3), np.uint8)
        objects = []
        for label in range(3):
            top, left = random.integers(30), 30 * label + random.integers(5)
            image[top : top + 30, left : left + 25, label] = 255
            ids[top : top + 30, left : left + 25] = label, 1, 2
            box = tfds.features.BBox(top / 60, left / 90, (top + 30) / 60, (left + 25) / 90)
            its_id = label + 256 + 2 * 256**2
            objects.append(
                {"id": its_id, "area": 750, "bbox": box, "label": label, "is_crowd": False}
            )
        example = {"image": image, "image/filename": f"{number:012}.jpg", "image/id": number}
        if has_panoptic:
            example |= {"panoptic_image": ids, "panoptic_image/filename": f"{number:012}.png"}
        yield number, {**example, "panoptic_objects" if has_panoptic else "objects": objects}


class Coco(coco.Coco, skip_registration=True):
    def _split_generators(self, dl_manager):
        return {"train": scenes(self.builder_config.has_panoptic)}


def build(data_dir):
    for config in ("2017", "2017_panoptic"):
        shardwright.build(tfds_builders.make(Coco, data_dir, config=config))
