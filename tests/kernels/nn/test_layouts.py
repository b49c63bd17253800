from oracle import ints, row, table

test_layouts = table(
    row("DataFormatDimMap", x=[-4, -1, 0, 1, 3]),
    row("DataFormatDimMap", x=[1], src_format="NHWC", dst_format="NHWW").fails(),
    row("DataFormatVecPermute", x=ints(5, 2), src_format="NDHWC", dst_format="NCDHW"),
    row("DataFormatVecPermute", x=[3, 4], src_format="NHWC", dst_format="NCWH"),
    row("DataFormatVecPermute", x=ints(3)).fails(),
)
