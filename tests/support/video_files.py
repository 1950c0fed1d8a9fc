"""A writer of H.264 test videos."""

import av
import numpy as np


def save_video(path, frames, rotation=0, timestamps=None, **options):
    """Encode the RGB `frames` at 30 fps, with a display rotation of `rotation` degrees. `options` go to libx264.

    `timestamps` gives a variable frame rate: the time of each frame, in 1/30 seconds.
    """
    with path.open("wb") as file, av.open(file, "w") as container:
        stream = container.add_stream("libx264", 30, options={"crf": "12", "g": "8", "preset": "veryfast", **options})
        codec = stream.codec_context
        codec.height, codec.width = np.rot90(frames[0], -rotation // 90).shape[:2]
        codec.pix_fmt = "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.rot90(pixels, -rotation // 90).copy(), "rgb24")
            frame.pts = index if timestamps is None else timestamps[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
