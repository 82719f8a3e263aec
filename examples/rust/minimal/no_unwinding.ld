/* A panic aborts this program, so it has no use for the 26 KiB of tables for unwinding. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.eh_frame_hdr) } } INSERT AFTER .text;
