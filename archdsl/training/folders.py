"""Tell which folders of a data set are its classes, and which split it into parts."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from archdsl.diagnostics import UsageError
from archdsl.diagnostics.words import abridged, listed

# Some of these cannot be read. They are listed so as to be named in an error, not passed over.
_SUFFIXES = ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
_CLUTTER = (".", "__MACOSX", "@eaDir", "lost+found")

# The first of these that a data set has, after the training part, is used for validation.
ROLES = {
    "training": "train(ing|val)?|trn|tr|learn(ing)?",
    "validation": "val(id(ate|ation|ating)?)?",
    "development": "dev(elopment)?|eval(uation|uate)?|holdout|heldout",
    "test": "test(s|ing)?|tst|ts",
}
# Words that say nothing of what a folder holds, as in training_set or trainimages.
_FILLER = "(data)?sets?|data|split|images?|imgs?|dir|folder|files|samples"
_PICTURES = (
    "(jpe?g|png|raw)?(images?|imgs?)|frames|photos|pictures|inputs?|originals?|rgb"
)
_MASKS = (
    "masks?|labels?|annotations?|anns?|annots?|segs?|segmentations?|gts?|(ground)?truths?"
    "|targets?|trimaps?"
)


@dataclass(frozen=True)
class Folder:
    """A folder's images, and those of its folders that lead to any, in the order of their names."""

    path: Path
    entries: "list[Path | Folder]"
    has_masks: bool = False
    """Whether folders of masks were left out of the entries."""

    @property
    def name(self) -> str:
        return composed(self.path.name)

    @cached_property
    def folders(self) -> "list[Folder]":
        return [each for each in self.entries if isinstance(each, Folder)]

    @cached_property
    def images(self) -> list[Path]:
        return [each for each in self.entries if isinstance(each, Path)]

    def all_images(self) -> list[Path]:
        return [
            image
            for each in self.entries
            for image in (each.all_images() if isinstance(each, Folder) else [each])
        ]

    @cached_property
    def words(self) -> list[str]:
        """The name's words, which are the same for `seg_train`, `SegTrain` and `seg-train2017`."""
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name).lower()
        return re.findall(
            r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced)
        )

    def has_word(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.words)

    @cached_property
    def role(self) -> str | None:
        """The part of a split that the name suggests. A class may have such a name too."""
        return next(filter(None, map(_role, self.words)), None)

    @cached_property
    def subject(self) -> list[str]:
        """The words beside the role: `seg` for `seg_train`, and none for `training_set`."""
        return [
            word
            for word in self.words
            if not _role(word) and not re.fullmatch(_FILLER, word)
        ]


Classes = list[tuple[str, Folder]]


class Parts(NamedTuple):
    training: Classes
    validation: Classes


def composed(name: str) -> str:
    """macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name)


def read(path: Path, holders: tuple[Path, ...] = ()) -> Folder:
    real = path.resolve()
    if any(holder.is_relative_to(real) for holder in holders):
        raise UsageError(f"{path} links to a folder that holds it; remove the link")
    entries: list[Path | Folder] = []
    for each in sorted(path.iterdir(), key=lambda each: composed(each.name)):
        if each.name.startswith(_CLUTTER):
            continue
        if each.is_dir():
            if (folder := read(each, (*holders, real))).entries:
                entries.append(folder)
        elif each.suffix.lower() in _SUFFIXES.split():
            entries.append(each)
    return Folder(path, entries)


def parts(folder: Folder, known: Collection[str] = ()) -> Parts:
    """The classes of each part. `known` names are classes, whatever they look like."""
    if not folder.entries:
        raise UsageError(
            f"{folder.path} has no images; it needs a folder of them for each class"
        )
    folder = _unwrapped(_without_masks(folder), known)
    if _is_split(folder) and not all(map(_is_split, folder.folders)):
        return _split_above_classes(folder, known)
    if any(map(_is_split, folder.folders)):
        return _split_within_classes(folder)
    return Parts(_classes(folder, known), [])


def parts_of_older_run(folder: Folder) -> Parts:
    """The parts as they were for a run whose record has no `held_out`, which must keep its images."""
    named = {each.name.lower(): each for each in folder.folders}
    if "train" not in named or named["train"].images:
        return Parts(_by_name(folder), [])
    others = [
        named[name] for name in ("val", "valid", "validation", "test") if name in named
    ]
    return Parts(_by_name(named["train"]), _by_name(others[0]) if others else [])


def _role(word: str) -> str | None:
    for role, pattern in ROLES.items():
        if re.fullmatch(f"({pattern})({_FILLER})?", word):
            return role
    return None


def _without_masks(folder: Folder) -> Folder:
    """Where `images/` stands beside `masks/`, at any depth, only the former holds samples."""
    masks = [each for each in folder.folders if _is_named_as_masks(each)]
    pictures = [
        each
        for each in folder.folders
        if masks and each not in masks and _is_masked(each, masks, folder)
    ]
    entries = [
        _without_masks(each) if isinstance(each, Folder) else each
        for each in folder.entries
        if isinstance(each, Path)
        or not pictures
        or each in pictures
        or (each.role and each not in masks)
    ]
    return Folder(folder.path, entries, has_masks=bool(pictures))


def masked(folder: Folder) -> Iterator[tuple[Folder, Folder]]:
    """Each folder of images at any depth, with the one of its masks."""
    masks = [each for each in folder.folders if _is_named_as_masks(each)]
    for each in folder.folders:
        if not (masks and each not in masks and _is_masked(each, masks, folder)):
            yield from masked(each)
        elif own := [one for one in masks if one.role == each.role]:
            if own[1:]:
                raise UsageError(
                    f"{listed(x.path for x in own)} could each hold the masks of {each.path}"
                )
            yield each, own[0]


def role_within(image: Path, top: Path) -> str | None:
    """The part of a split that the folders on the way to an image name."""
    roles = (
        Folder(Path(name), []).role for name in image.parent.relative_to(top).parts
    )
    return next(filter(None, roles), None)


def _is_named_as_masks(folder: Folder) -> bool:
    # seg_train and seg_test are the parts of a well-known set of scenes.
    return folder.has_word(_MASKS) and not (folder.role and folder.subject == ["seg"])


def _is_masked(folder: Folder, masks: list[Folder], parent: Folder) -> bool:
    """Whether these are the images of those masks, rather than a class such as `face` beside `mask`."""
    if all(re.fullmatch(_PICTURES, word) for word in folder.subject):
        return folder.has_word(_PICTURES) or any(
            each.role and each.role == folder.role for each in masks
        )
    return (
        len(parent.folders) == 2
        and masks[0].words in (["masks"], ["labels"], ["annotations"])
        and [each.stem for each in folder.all_images()]
        == [each.stem for each in masks[0].all_images()]
    )


def _unwrapped(folder: Folder, known: Collection[str]) -> Folder:
    """Archives often put everything in one more folder."""
    while len(folder.folders) == 1:
        (inner,) = folder.folders
        if (
            not inner.folders
            or inner.name in known
            or (folder.images and not inner.role)
        ):
            break
        folder = inner
    return folder


def _is_split(folder: Folder) -> bool:
    """One name proves nothing, as `train` beside `bus` shows. Two parts that belong together do."""
    return any(
        one.role != other.role
        and (one.subject == other.subject or _share_folders(one, other))
        for one, other in combinations(
            [each for each in folder.folders if each.role], 2
        )
    )


def _share_folders(one: Folder, other: Folder) -> bool:
    return not {each.name for each in one.folders}.isdisjoint(
        each.name for each in other.folders
    )


def _with_role(folders: Sequence[Folder], role: str | None) -> Folder | None:
    found = [each for each in folders if each.role and each.role == role]
    found = [
        each for each in found if each.name.isalpha() and not each.subject
    ] or found
    if len(found) > 1:
        raise UsageError(
            f"{listed(each.path for each in found)} could each be the {role} part; "
            "merge them, or give one as --data"
        )
    return found[0] if found else None


def _validation_role(folders: Sequence[Folder]) -> str | None:
    roles = {each.role for each in folders} - {"training"}
    return next((role for role in ROLES if role in roles), None)


def _split_above_classes(folder: Folder, known: Collection[str]) -> Parts:
    # A competition's test images have no classes, so they cannot be scored.
    labelled = [each for each in folder.folders if _unwrapped(each, known).folders]
    training = _with_role(folder.folders, "training")
    validation = _with_role(labelled, _validation_role(labelled))
    classes = _classes(_unwrapped(training, known), known) if training else []
    if validation is None:
        if not classes:
            raise _in_no_class(folder.all_images()[0])
        return Parts(classes, [])
    known = {*known, *(name for name, _ in classes)}
    return Parts(classes, _classes(_unwrapped(validation, known), known))


def _split_within_classes(folder: Folder) -> Parts:
    if folder.images:
        raise _in_no_class(folder.images[0])
    inner = [part for each in folder.folders for part in each.folders]
    if any(len(part.folders) > 1 for part in inner):
        split = next(filter(_is_split, folder.folders))
        raise UsageError(
            f"{split.path} looks like a whole data set, not a class; give it as --data"
        )
    for each in folder.folders:
        if stray := each.images or [one.path for one in each.folders if not one.role]:
            raise UsageError(
                f"{stray[0]} is in no part, though the classes are split into "
                f"{listed(sorted({part.name for part in inner if part.role}))}"
            )
    return Parts(
        *(
            [
                (each.name, part)
                for each in folder.folders
                if (part := _with_role(each.folders, role))
            ]
            for role in ("training", _validation_role(inner))
        )
    )


def _classes(folder: Folder, known: Collection[str]) -> Classes:
    if folder.images:
        raise _in_no_class(folder.images[0])
    for each in folder.folders:
        if each.name in known:
            continue
        if len(folder.folders) == 1 and (folder.has_masks or each.has_word(_PICTURES)):
            raise UsageError(
                f"{each.all_images()[0]} is in no class; "
                "put each class's images in a folder of their own, or give each a mask that is an image"
            )
        if _may_be_a_part(each, folder):
            inner = listed(abridged([one.name for one in each.folders], 3))
            raise UsageError(
                f"cannot tell whether {each.path} is a class, or a part of the data with the "
                f"classes {inner}; give it as --data, or else move its images out of their folders"
            )
    return _by_name(folder)


def _may_be_a_part(folder: Folder, parent: Folder) -> bool:
    if len(folder.folders) < 2:
        return False
    if folder.role == "training" or folder.words in (["fold"], ["split"], ["part"]):
        return True
    return bool(folder.role) and any(
        _share_folders(folder, other) for other in parent.folders if other is not folder
    )


def _by_name(folder: Folder) -> Classes:
    return [(each.name, each) for each in folder.folders]


def _in_no_class(image: Path) -> UsageError:
    return UsageError(
        f"{image} is in no class; put each class's images in a folder of their own"
    )
