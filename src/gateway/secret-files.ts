/** A secret setting may be kept in a file, as Docker and Kubernetes provide it. */
import { readFileSync } from 'node:fs'
import { textOf } from '../fingerprint/json-text.js'

/** The variable's value, or the text of the file that `VARIABLE_FILE` names. */
export function secretFrom(env: NodeJS.ProcessEnv, variable: string): string | undefined {
  const file = env[`${variable}_FILE`]
  if (file === undefined) return env[variable]
  if (env[variable]?.trim()) throw new Error(`${variable} and ${variable}_FILE are both set: keep one`)
  return readSecret(`${variable}_FILE`, file.trim())
}

/** A list may have an item on each line. No error repeats the path, in case it is the secret itself. */
export function readSecret(setting: string, file: string): string {
  if (!file) throw new Error(`${setting} is blank: name the file, or leave the setting out`)
  let bytes: Buffer
  try {
    bytes = readFileSync(file)
  } catch (error) {
    throw new Error(`${setting} names a file that cannot be read: ${(error as NodeJS.ErrnoException).code}`)
  }
  const text = textOf(bytes)?.trim()
  if (text === undefined || text.includes('\0'))
    throw new Error(`${setting} names a file that is not UTF-8: save it as UTF-8`)
  if (!text) throw new Error(`${setting} names an empty file: put the value in it, or leave the setting out`)
  return text
    .split(/[\r\n]/)
    .map((line) => line.trim())
    .filter(Boolean)
    .join(',')
}
