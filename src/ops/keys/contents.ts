/** What a key stores, as an operator reads it. Each part is opened alone, so one that cannot be read hides no other. */

import type { Payloads } from '../../engine/storage/payloads.js'
import { ANSWER, signalSlot } from '../../engine/storage/slots.js'
import { decodeValue, isValue, jsonIn } from '../../engine/work/values.js'
import { type StoredResponse, unpackResponse } from '../../http/response.js'
import { type KeyRecord, WHOLE } from '../../model/record.js'

/** Throws without the secret that encrypted the value. */
export type Opener = () => Promise<unknown>

export interface Values {
  /** What a defined operation returned. */
  readonly result: Opener | undefined
  /** What each step gave. A wait has its `meanwhile` while it waits, and then its signal's value. */
  readonly steps: ReadonlyMap<string, Opener>
  /** The signals that no wait has taken yet, by name. */
  readonly signals: ReadonlyMap<string, Opener>
}

export function valuesOf(payloads: Payloads, record: KeyRecord): Values {
  const opener =
    (name: string, stored: Uint8Array): Opener =>
    () =>
      payloads.loadWhole(record, name, stored).then(decodeValue)
  const [steps, signals] = [new Map<string, Opener>(), new Map<string, Opener>()]
  for (const { name, fate, value } of record.signals) {
    if (value) (fate === 'kept' ? signals : steps).set(name, opener(signalSlot(name), value))
  }
  // A batch holds the values of all its items, each of which has a key to show its own.
  for (const { name, kind, value, error } of record.effects) {
    if (value && !error && kind !== 'batch') steps.set(name, opener(name, value))
  }
  const result = record.definition && record.state === 'completed' ? record.payload : undefined
  return { result: result && opener(WHOLE, result), steps, signals }
}

/** What the work ended with, or an unknown key's saved error. A value is shown as the JSON body of a 200. */
export async function resultOf(payloads: Payloads, record: KeyRecord): Promise<StoredResponse | undefined> {
  return responseIn(record.payload && (await payloads.locate(record, record.payload).load()))
}

/** What retries get. Of a key that was handed over, that is its route's answer, and not its operation's value. */
export async function responseOf(payloads: Payloads, record: KeyRecord): Promise<StoredResponse | undefined> {
  if (!record.definition?.isHandedOver) return resultOf(payloads, record)
  return responseIn(record.answer && (await payloads.locate(record, record.answer, ANSWER).load()))
}

function responseIn(payload: Uint8Array | undefined): StoredResponse | undefined {
  if (!payload) return undefined
  if (isValue(payload)) return { status: 200, headers: {}, body: Buffer.from(jsonIn(payload)) }
  const response = unpackResponse(payload)
  const headers = Object.entries(response.headers).filter(([name]) => !name.startsWith(':'))
  return { ...response, headers: Object.fromEntries(headers) }
}
