"""What a run stores: its folder, journal, checkpoints, exported models and telemetry."""
