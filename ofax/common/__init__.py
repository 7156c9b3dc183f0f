"""What every part needs: settings, messages, files, text, images, hardware and the hub."""
