"""The RGB palette for lesions, shared by rendered images and DICOM outputs."""

Colour = tuple[int, int, int]

LESION_COLOURS: tuple[Colour, ...] = (
    (6, 214, 160), (58, 134, 255), (199, 125, 255), (255, 99, 132), (0, 200, 255), (170, 230, 60),
)  # fmt: skip


def get_lesion_colour(lesion_id: int) -> Colour:
    return LESION_COLOURS[(lesion_id - 1) % len(LESION_COLOURS)]
