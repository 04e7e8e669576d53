"""Audio input, conversion and synthesis. The pipeline processes 16 kHz mono float32."""
