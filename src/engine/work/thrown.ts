/** What a step threw, as a value, so that a handler that caught it gets the same on every later run. */
import { decodeValue, encodeValue } from './values.js'

interface Thrown {
  readonly isError: boolean
  readonly data: unknown
  readonly cause?: Thrown | undefined
}

export function encodeThrown(thrown: unknown): Uint8Array {
  return encodeValue(describe(thrown, []))
}

export function decodeThrown(payload: Uint8Array): unknown {
  return revive(decodeValue(payload))
}

function describe(thrown: unknown, causes: readonly unknown[]): Thrown {
  if (typeof thrown !== 'object' || thrown === null) return { isError: false, data: thrown }
  const isError = thrown instanceof Error
  const names = isError ? ['name', 'message'] : []
  // Inherited members count, because `http-errors` keeps the status in its class.
  for (const name in thrown) names.push(name)
  const members = names.map((name) => [name, Reflect.get(thrown, name)] as const)
  const hasCause = isError && thrown.cause !== undefined && !causes.includes(thrown)
  return {
    isError,
    data: Object.fromEntries(members.filter(([, member]) => isPlain(member, new Set()))),
    cause: hasCause ? describe(thrown.cause, [...causes, thrown]) : undefined,
  }
}

/** A member with a function or an instance anywhere in it belongs to a client, and may hold its credentials. */
function isPlain(member: unknown, within: Set<unknown>): boolean {
  if (typeof member !== 'object') return typeof member !== 'function' && typeof member !== 'symbol'
  if (member === null || member instanceof Date) return true
  const prototype = Object.getPrototypeOf(member)
  const isData = Array.isArray(member) || prototype === null || Object.getPrototypeOf(prototype) === null
  if (!isData || within.has(member)) return false
  const inner = new Set(within).add(member)
  return Object.values(member).every((item) => isPlain(item, inner))
}

function revive({ isError, data, cause }: Thrown): unknown {
  return isError ? Object.assign(new Error('', cause && { cause: revive(cause) }), data) : data
}
