"""The engine as a child process of Blender: `python -m snapsplat.server DIRECTORY`."""
