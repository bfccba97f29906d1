"""The one place where a request becomes checked, bounded values or a 4xx."""
