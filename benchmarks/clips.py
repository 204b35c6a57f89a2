"""Films the manual's clips: the first seconds of three blocks' seed 0 on each locomotion task."""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from imageio_ffmpeg import get_ffmpeg_exe

import loopdt
from loopdt.studies.folder import StudyFolder
from loopdt.studies.plan import Cell

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
SECONDS = 5
SMALL = (
    "fps=12.5,scale=200:-1:flags=area,split[frames][copy];[copy]palettegen=32[colors];"
    "[frames][colors]paletteuse=dither=none"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="The folder of a finished locomotion study")
    folder = StudyFolder.read(parser.parse_args().study)
    with TemporaryDirectory() as scratch:
        for name in folder.plan.data:
            policy = loopdt.Policy.load(folder.run_folder(Cell(name, "3 blocks", 0)))
            loopdt.evaluate(policy, episodes=1, video=(film := f"{scratch}/{name}.mp4"))
            source = ["-loglevel", "error", "-t", str(SECONDS), "-i", film]
            clip = ["-filter_complex", SMALL, "-y", FIGURES / f"{name.lower()}.gif"]
            subprocess.run([get_ffmpeg_exe(), *source, *clip], check=True)


if __name__ == "__main__":
    main()
