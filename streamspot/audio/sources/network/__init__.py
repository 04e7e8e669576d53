"""Sources that read network streams: RTSP, HTTP, HLS and RTP."""
