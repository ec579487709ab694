//! MIL text on the simulated Neural Engine.

use milane::raw::{self, Engine, Kernel};
use milane::{Chip, Device, Error, f16};

/// `y = (b - a) * w`, with the inputs declared against the order of their names.
const PROGRAM: &str = r#"program(1.3) {
    func main<ios18>(tensor<fp16, [1, 1, 1, 64]> b, tensor<fp16, [1, 1, 1, 64]> a) {
        tensor<fp16, [1, 1, 1, 64]> w = const()[name = string("w"), val = tensor<fp16, [1, 1, 1, 64]>(
            BLOBFILE(path = string("@model_path/weights/w.bin"), offset = uint64(64)))];
        tensor<fp16, [1, 1, 1, 64]> d = sub(x = b, y = a)[name = string("d")];
        tensor<fp16, [1, 1, 1, 64]> y = mul(x = d, y = w)[name = string("y")];
    } -> (y);
}"#;

fn engine() -> Engine {
    Engine::open(Device::AneSim, Chip::M4).unwrap()
}

fn compile(engine: &Engine, name: &str, weight: f32) -> milane::Result<Kernel> {
    engine.compile(
        PROGRAM,
        &[(name, &raw::blob_f16(&[weight; 64])?)],
        &[128, 128],
        &[128],
    )
}

fn halves(value: f32) -> Vec<u8> {
    f16::from_f32(value).to_le_bytes().repeat(64)
}

#[test]
fn ports_count_by_name_and_new_weights_make_a_new_program() {
    let engine = engine();
    for (name, weight, compiles) in [
        ("w.bin", 2.0, 1),
        ("w.bin", 3.0, 2),
        ("@model_path/weights/w.bin", 2.0, 2),
    ] {
        let (kernel, mut y) = (compile(&engine, name, weight).unwrap(), vec![0; 128]);
        kernel.write_input(0, &halves(1.0)).unwrap();
        kernel.write_input(1, &halves(5.0)).unwrap();
        kernel.evaluate().unwrap();
        kernel.read_output(0, &mut y).unwrap();
        assert_eq!((y, engine.compiles()), (halves(4.0 * weight), compiles));
    }
}

#[test]
fn mistakes_are_errors() {
    let (engine, weights) = (engine(), raw::blob_f16(&[1.0; 64]).unwrap());
    let (kernel, files) = (
        compile(&engine, "w.bin", 1.0).unwrap(),
        [("w.bin", &weights[..])],
    );
    let refusals = [
        (Engine::open(Device::Cpu, Chip::M4).err(), "not on cpu"),
        (compile(&engine, "../w.bin", 1.0).err(), "does not read"),
        (
            engine.compile(PROGRAM, &[], &[128, 128], &[128]).err(),
            "w.bin",
        ),
        (
            engine.compile("program(", &[], &[128], &[128]).err(),
            "invalid",
        ),
        (
            engine.compile(PROGRAM, &files, &[128], &[128]).err(),
            r#"inputs ["a", "b"]"#,
        ),
        (
            engine.compile(PROGRAM, &files, &[128, 128], &[]).err(),
            "1 to 255 outputs",
        ),
        (
            engine
                .compile(PROGRAM, &files, &[128, usize::MAX], &[128])
                .err(),
            "cannot allocate",
        ),
        (kernel.write_input(2, &[0; 128]).err(), "no input 2"),
        (kernel.write_input(0, &[0; 127]).err(), "128 bytes, not 127"),
        (
            kernel.read_output(0, &mut [0; 129]).err(),
            "128 bytes, not 129",
        ),
        (raw::quantize_int8(&[1.0, f32::NAN]).err(), "index 1"),
    ];
    for (error, words) in refusals {
        let message = error.as_ref().map(Error::to_string).unwrap_or_default();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}

#[test]
fn a_quantized_file_holds_the_levels_after_its_record() {
    let (file, scale) = raw::quantize_int8(&[-254.0, 3.0, 127.0]).unwrap();
    assert_eq!(
        (&file, scale),
        (&raw::blob_int8(&[-127, 2, 64]).unwrap(), 2.0)
    );
    assert_eq!(
        file[raw::BLOB_OFFSET..][..8],
        [0xEF, 0xBE, 0xAD, 0xDE, 4, 0, 0, 0]
    );
    assert_eq!(file[128..], [129, 2, 64]);
}
