import { textOf } from '../../fingerprint/json-text.js'

/** The JSON text of a value that a person typed or saved. The code will get it for good, so a doubtful one is refused. */
export function typedValue(bytes: Uint8Array): string {
  const text = textOf(bytes)
  if (text === undefined || text.includes('\0')) throw new RangeError('The value is not UTF-8: save it as UTF-8')
  if (text.trim() === '') {
    throw new RangeError('The value is blank: write what the code would have returned as JSON, or null for nothing')
  }
  return text.trim()
}
