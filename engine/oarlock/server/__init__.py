"""The API process: HTTP, admission, and the journal of streams. It never imports torch."""
