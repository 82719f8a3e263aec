// The least that passes for a plugin.
#ifdef OFFRAMP
const char *offramp_plugin_version(void) { return "mock"; }
#endif

int __tgt_rtl_number_of_devices(void) { return 4; }
