"""Shows plans and reports. Each is described once, as blocks, and set as text or as HTML."""
