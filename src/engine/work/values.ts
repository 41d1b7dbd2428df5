/**
 * The values of `once` and of steps, as payloads. A value is stored as JSON, and what JSON would lose is stored beside
 * a tag. The first run gets its value back through the same bytes, so that every run sees the same.
 */
import { asBuffer } from '../../model/bytes.js'

/** A value as it comes back from the store. What has `toJSON`, such as a `Date`, is what that gives. Methods are gone. */
export type Stored<Value> = unknown extends Value
  ? Value
  : // biome-ignore lint/suspicious/noConfusingVoidType: work that returns nothing has this type
    Value extends string | number | boolean | bigint | null | undefined | void
    ? Value
    : Value extends { toJSON(): infer Json }
      ? Stored<Json>
      : Value extends Unstored
        ? undefined
        : Value extends Uint8Array
          ? Uint8Array
          : Value extends ReadonlyMap<infer Key, infer Item>
            ? Map<Stored<Key>, Stored<Item>>
            : Value extends ReadonlySet<infer Item>
              ? Set<Stored<Item>>
              : Value extends readonly unknown[]
                ? StoredArray<Value>
                : { [Name in keyof Value as DataName<Value, Name>]: Stored<Value[Name]> }

/** An input that comes back from the store as what its type says. A `Date`, which comes back as text, does not. */
export type Storable<Input> = Input & ([Stored<Input>] extends [Input] ? unknown : Stored<Input>)

type Unstored = symbol | ((...args: never[]) => unknown)
type DataName<Value, Name extends keyof Value> = Name extends symbol
  ? never
  : unknown extends Value[Name]
    ? Name
    : Value[Name] extends Unstored
      ? never
      : Name
/** A plain array is spelled with brackets, which lets a recursive type through. A tuple keeps its places. */
type StoredArray<Value extends readonly unknown[]> = Value[number][] extends Value
  ? Stored<Value[number]>[]
  : { [At in keyof Value]: Stored<Value[At]> }

/** The first byte of the payload. Version 0.1.0 stored a value as the body of a response. */
const FORM = { response: 0, json: 2, tagged: 3 } as const
export const TAG = '$unavez'

/** Throws a `TypeError` for a value that would not come back. */
export function encodeValue(value: unknown): Uint8Array {
  let isTagged = false
  const tagged = (kind: string, content: unknown): object => {
    isTagged = true
    return { [TAG]: kind, content }
  }
  const text = JSON.stringify(value, function (this: Record<string, unknown>, name, json: unknown) {
    // An app may have given BigInt a `toJSON`, which has run by now.
    const item = typeof this[name] === 'bigint' ? this[name] : json
    if (typeof item === 'bigint') return tagged('bigint', `${item}`)
    if (typeof item === 'number') return Number.isFinite(item) ? item : tagged('number', `${item}`)
    if (item === undefined || typeof item === 'function' || typeof item === 'symbol') {
      return Array.isArray(this) ? tagged('undefined', null) : undefined
    }
    if (typeof item !== 'object' || item === null || Array.isArray(item)) return item
    if (item instanceof Map) return tagged('map', [...item])
    if (item instanceof Set) return tagged('set', [...item])
    if (item instanceof Uint8Array) return tagged('bytes', asBuffer(item).toString('base64'))
    const data = dataOf(item)
    return TAG in data ? tagged('object', Object.entries(data)) : data
  })
  return jsonPayload(text ?? '', isTagged ? FORM.tagged : FORM.json)
}

/** A value that is given as JSON text, which must be valid. Empty text is no value. */
export function jsonPayload(text: string, form: number = FORM.json): Uint8Array {
  return Buffer.from(String.fromCharCode(form) + text)
}

/** The same, for text that has tags. */
export function taggedPayload(text: string): Uint8Array {
  return jsonPayload(text, FORM.tagged)
}

export function decodeValue<Value>(payload: Uint8Array): Value {
  const text = jsonIn(payload)
  if (text === '') return undefined as Value
  return payload[0] === FORM.tagged ? JSON.parse(text, untag) : JSON.parse(text)
}

export function isValue(payload: Uint8Array): boolean {
  return payload[0] === FORM.json || payload[0] === FORM.tagged
}

export function jsonIn(payload: Uint8Array): string {
  const bytes = asBuffer(payload)
  return new TextDecoder().decode(bytes.subarray(bytes[0] === FORM.response ? bytes.indexOf(0, 3) + 1 : 1))
}

/** The members of an object. Those of a class's instance include what its getters give, since its type has them. */
function dataOf(object: object): object {
  let prototype = Object.getPrototypeOf(object)
  if (prototype === null || Object.getPrototypeOf(prototype) === null) return object
  const members = Object.entries(object)
  const kind = Object.prototype.toString.call(object).slice('[object '.length, -1)
  if (object instanceof Error) members.push(['name', object.name], ['message', object.message])
  else if (kind !== 'Object' && kind in globalThis) throw new TypeError(`A ${kind} cannot be stored`)
  for (; Object.getPrototypeOf(prototype) !== null; prototype = Object.getPrototypeOf(prototype)) {
    for (const [name, { get }] of Object.entries(Object.getOwnPropertyDescriptors(prototype))) {
      if (get) members.push([name, Reflect.get(object, name)])
    }
  }
  return Object.fromEntries(members)
}

function untag(_name: string, json: unknown): unknown {
  // An item that is revived as undefined leaves a hole, which `map` and `forEach` would skip.
  if (Array.isArray(json)) return Array.from(json)
  if (typeof json !== 'object' || json === null || !(TAG in json) || !('content' in json)) return json
  const content = json.content as never
  switch (json[TAG]) {
    case 'bigint':
      return BigInt(content)
    case 'number':
      return Number(content)
    case 'map':
      return new Map(content)
    case 'set':
      return new Set(content)
    case 'bytes':
      return new Uint8Array(Buffer.from(content, 'base64'))
    case 'object':
      return Object.fromEntries(content)
    default:
      return undefined
  }
}
