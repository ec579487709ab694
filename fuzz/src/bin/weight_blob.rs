//! A weight file, read by a sound program. Three bytes before it pick the type, length and offset.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [dtype, len, offset, weights @ ..] = input else {
        return;
    };
    let dtypes = ["fp16", "fp32", "uint8", "int8", "int4", "uint4", "int32"];
    let dtype = dtypes[usize::from(*dtype) % dtypes.len()];
    let ty = format!("tensor<{dtype}, [1, 1, 1, {len}]>");
    let file = format!(r#"path = string("@model_path/weights/w.bin"), offset = uint64({offset})"#);
    let text = format!(
        r#"program(1.3)
        [buildInfo = dict<string, string>({{{{"coremltools-version", "9.0"}}}})]
        {{
            func main<ios18>({ty} x) {{
                {ty} w = const()[name = string("w"), val = {ty}(BLOBFILE({file}))];
                {ty} y = add(x = x, y = w)[name = string("y")];
            }} -> (y);
        }}"#
    );
    milane_fuzz::compile_mil(&text, weights);
});
