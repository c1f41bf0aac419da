"""Which folders are classes, and which are parts of a split."""

import re
from itertools import product

import pytest

from archdsl import UsageError
from archdsl.training import data


def found(root, layout):
    """`a,b/c` makes a/c and b/c, each with an image. A name with a dot is a file."""
    for pattern in layout.split():
        for names in product(*(each.split(",") for each in pattern.split("/"))):
            path = root.joinpath(*names)
            path = path if path.suffix else path / "0.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    return data.find(str(root))


def places(samples, root):
    return [each.image.parent.relative_to(root).as_posix() for each in samples]


@pytest.mark.parametrize(
    ("layout", "training", "validation"),
    [
        *(
            (f"{one},{other}/cat,dog", f"{one}/{{}}", f"{other}/{{}}")
            for one, other in [
                ("Train", "Validation"),
                ("TRAINING", "testing"),
                ("train", "dev"),
                ("train", "eval"),
                ("train", "hold-out"),
                ("train2017", "val2017"),
                ("training_set", "test_set"),
                ("trainset", "valset"),
                ("TrainImages", "TestImages"),
                ("1-train", "2-valid"),
                ("pets_train", "test"),
            ]
        ),
        ("train,test,val/cat,dog", "train/{}", "val/{}"),
        ("train/cat,dog", "train/{}", None),
        ("train/cat,dog cover.png", "train/{}", None),
        ("train/cat,dog test", "train/{}", None),
        ("train,train_extra,val/cat,dog", "train/{}", "val/{}"),
        ("pets/v1/train,test/cat,dog", "pets/v1/train/{}", "pets/v1/test/{}"),
        ("PetImages/cat,dog", "PetImages/{}", None),
        (
            "seg_train/seg_train/cat,dog seg_test/seg_test/cat,dog seg_pred/seg_pred",
            "seg_train/seg_train/{}",
            "seg_test/seg_test/{}",
        ),
        ("cat,dog/train,test", "{}/train", "{}/test"),
        ("cat,dog/images,masks", "{}/images", None),
        ("images,masks,depth/cat,dog", "images/{}", None),
        ("Images/cat,dog Annotations/cat,dog/0.xml", "Images/{}", None),
        ("images,labels/train,val/cat,dog", "images/train/{}", "images/val/{}"),
    ],
)
def test_parts_are_not_classes(tmp_path, layout, training, validation):
    result = found(tmp_path, layout)
    assert result.classes == ["cat", "dog"]
    for samples, place in [(result.samples, training), (result.validation, validation)]:
        assert [each.label for each in samples] == (result.classes if place else [])
        assert places(samples, tmp_path) == [
            place.format(each.label) for each in samples
        ]


@pytest.mark.parametrize(
    "names",
    [
        "bus,car,train",
        "bullet_train,test_tube,train",
        "freight-train,passenger-train",
        "invalid,valid",
        "mask,no_mask",
        "face,mask",
        "invoice,label,photo",
    ],
)
@pytest.mark.parametrize("layout", ["{}", "train/{}", "train,test/{}", "{}/train,test"])
def test_a_class_may_look_like_a_part(tmp_path, layout, names):
    assert found(tmp_path, layout.format(names)).classes == names.split(",")


def test_a_class_may_keep_its_images_in_folders(tmp_path):
    result = found(tmp_path, "cat,dog/day,night")
    assert [each.label for each in result.samples] == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("train,test", "train/0.png is in no class"),
        ("val,test", "is in no class"),
        ("train,test/cat,dog train/preview.png", "preview.png is in no class"),
        ("images,masks", "images/0.png is in no class"),
        ("img,ground_truth", "is in no class"),
        ("JPEGImages,SegmentationClass,SegmentationObject", "is in no class"),
        ("imagesTr,labelsTr,imagesTs", "is in no class"),
        ("train_images,train_masks", "is in no class"),
        ("train,train_masks", "is in no class"),
        ("scans,masks", "scans/0.png is in no class"),
        ("images labels/0.txt", "is in no class"),
        ("train,val/images,masks", "is in no class"),
        ("images,annotations/training,validation", "is in no class"),
        ("train/steam,diesel car", "cannot tell whether"),
        ("train,extra/cat,dog", "cannot tell whether"),
        ("photos,test/cat,dog", "cannot tell whether"),
        ("fold1,fold2/cat,dog", "cannot tell whether"),
        ("train1,train2,val/cat,dog", "could each be the training part"),
        ("small,large/train,test/cat,dog", "a whole data set"),
        ("cat/train,test dog", "dog/0.png is in no part"),
    ],
)
def test_what_has_no_clear_classes_is_refused(tmp_path, layout, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        found(tmp_path, layout)
