// Arithmetic with the CPU's bits. It needs places.cuh.
//
// CuPy compiles with -ftz=true, so every float32 operation is written in PTX, which keeps subnormals and never fuses.

// Numbered as distcomm/dtypes.py does.
enum Number { kBool = 1, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kBF16, kF32, kF64, kC64, kC128 };
enum Op { kSum, kProd, kMin, kMax };

DEVICE int number_of(i64 element) { return element >> 8 & 0xff; }

#define PTX_BINARY(name, instruction)                   \
  DEVICE float name(float a, float b) {                 \
    asm(instruction " %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                           \
  }
PTX_BINARY(add, "add.rn.f32")
PTX_BINARY(subtract, "sub.rn.f32")
PTX_BINARY(multiply, "mul.rn.f32")
PTX_BINARY(divide, "div.rn.f32")
DEVICE double add(double a, double b) { return __dadd_rn(a, b); }
DEVICE double subtract(double a, double b) { return __dsub_rn(a, b); }
DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }
DEVICE double divide(double a, double b) { return __ddiv_rn(a, b); }

struct Half {
  u16 bits;
};
struct Brain {
  u16 bits;
};
struct Bool {
  u8 byte;
};
template <class T>
struct Complex {
  T re, im;
};

// From how a dtype is stored to what it is combined in.
template <class T>
DEVICE T widen(T value) {
  return value;
}
DEVICE Bool widen(Bool value) { return {value.byte != 0}; }
DEVICE float widen(Brain value) { return __uint_as_float((u32)value.bits << 16); }
DEVICE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

DEVICE double as_double(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

// A double on its way to 16 bits is rounded to odd here, so that the second rounding is the only one that counts.
DEVICE float as_float(float value) { return value; }
DEVICE float as_float(double value) {
  float truncated;
  asm("cvt.rz.f32.f64 %0, %1;" : "=f"(truncated) : "d"(value));
  return __uint_as_float(__float_as_uint(truncated) | (as_double(truncated) != value));
}

template <class T>
DEVICE void narrow(T value, T& stored) {
  stored = value;
}
DEVICE void narrow(float value, double& stored) { stored = as_double(value); }
DEVICE void narrow(double value, float& stored) { asm("cvt.rn.f32.f64 %0, %1;" : "=f"(stored) : "d"(value)); }
template <class T>
DEVICE void narrow(T value, Half& stored) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(as_float(value)));
}
template <class T>
DEVICE void narrow(T value, Brain& stored) {
  u32 bits = __float_as_uint(as_float(value));
  stored.bits = ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// NaN wins, and -0 is below +0. Compared as integers, in which subnormals are not zero.
template <class Signed>
DEVICE Signed pick(int op, Signed a, Signed b, Signed magnitude, Signed infinity) {
  if ((a & magnitude) > infinity) return a;
  if ((b & magnitude) > infinity) return b;
  return ((a < 0 ? a ^ magnitude : a) < (b < 0 ? b ^ magnitude : b)) == (op == kMin) ? a : b;
}

template <class T>
DEVICE T combine(int op, T a, T b) {
  return op == kSum ? (T)((u64)a + (u64)b) : op == kProd ? (T)((u64)a * (u64)b) : (a < b) == (op == kMin) ? a : b;
}
DEVICE Bool combine(int op, Bool a, Bool b) {
  return {(u8)(op == kSum || op == kMax ? a.byte | b.byte : a.byte & b.byte)};
}
DEVICE float combine(int op, float a, float b) {
  if (op <= kProd) return op == kSum ? add(a, b) : multiply(a, b);
  return __int_as_float(pick(op, __float_as_int(a), __float_as_int(b), 0x7fffffff, 0x7f800000));
}
DEVICE double combine(int op, double a, double b) {
  if (op <= kProd) return op == kSum ? add(a, b) : multiply(a, b);
  return __longlong_as_double(
      pick(op, __double_as_longlong(a), __double_as_longlong(b), 0x7fffffffffffffffLL, 0x7ff0000000000000LL));
}
template <class T>
DEVICE Complex<T> combine(int op, Complex<T> a, Complex<T> b) {
  if (op == kSum) return {add(a.re, b.re), add(a.im, b.im)};
  return {subtract(multiply(a.re, b.re), multiply(a.im, b.im)), add(multiply(a.re, b.im), multiply(a.im, b.re))};
}

template <class T>
DEVICE T share(T total, int) {
  return total;
}
DEVICE float share(float total, int divisor) { return divide(total, (float)divisor); }
DEVICE double share(double total, int divisor) { return divide(total, (double)divisor); }
template <class T>
DEVICE Complex<T> share(Complex<T> total, int divisor) {
  return {share(total.re, divisor), share(total.im, divisor)};
}

// These call `visit` with a value of the type that `number` stands for.
template <class Visit>
DEVICE void with_float(int number, Visit visit) {
  number == kF16 ? visit(Half{}) : number == kBF16 ? visit(Brain{}) : number == kF32 ? visit(float{}) : visit(double{});
}

DEVICE bool is_float(int number) { return number >= kF16 && number <= kF64; }

template <class Visit>
DEVICE void with_other(int number, Visit visit) {
  switch (number) {
    case kBool:
      return visit(Bool{});
    case kI8:
      return visit((signed char)0);
    case kI16:
      return visit(short{});
    case kI32:
      return visit(int{});
    case kI64:
      return visit(i64{});
    case kU8:
      return visit(u8{});
    case kU16:
      return visit(u16{});
    case kU32:
      return visit(u32{});
    case kU64:
      return visit(u64{});
    case kC64:
      return visit(Complex<float>{});
    default:
      return visit(Complex<double>{});
  }
}
