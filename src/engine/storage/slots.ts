/** The places in a record that hold a payload. */
import { type KeyRecord, WHOLE } from '../../model/record.js'

/** Stands where an effect's name would, for a defined operation's input. No step's name has a control character. */
export const INPUT = '\0input'
export const ANSWER = '\0answer'
const SIGNAL = '\0signal '

/** The same, for the value of a signal. */
export function signalSlot(name: string): string {
  return SIGNAL + name
}

/** Each payload of a record, with the name under which it is sealed. */
export function payloadsOf({
  payload,
  answer,
  input,
  effects,
  signals,
}: KeyRecord): [name: string, stored: Uint8Array][] {
  const all = [
    [WHOLE, payload],
    [ANSWER, answer],
    [INPUT, input],
    ...effects.map(({ name, value }) => [name, value]),
    ...signals.map(({ name, value }) => [signalSlot(name), value]),
  ]
  return all.filter((entry): entry is [string, Uint8Array] => entry[1] !== undefined)
}
