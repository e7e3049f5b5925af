"""MSP-YOLACT (Zhou et al., Acta Photonica Sinica 54(4), 2025)."""
