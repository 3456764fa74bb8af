"""The shared vocabulary: settings, protocol, records, question files and answer scores."""
