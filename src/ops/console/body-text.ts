/** A response's body as a person reads it, whatever its compression and its charset. */
import { textOf } from '../../fingerprint/json-text.js'
import { codingsIn, decode } from '../../http/codings.js'
import type { StoredResponse } from '../../http/response.js'

const LARGEST_DECODED = 32 * 1024 * 1024

/** Undefined if it is not text. */
export async function bodyText({ headers, body }: StoredResponse): Promise<string | undefined> {
  const bytes = await decode(body, codingsIn(headers['content-encoding']), LARGEST_DECODED)
  if (!(bytes instanceof Uint8Array)) return undefined
  // Servers that name no charset and do not send UTF-8 nearly always send Latin-1, the default of old HTTP.
  const text = inCharset(bytes, charsetOf(`${headers['content-type']}`)) ?? textOf(bytes) ?? inCharset(bytes, 'latin1')
  // Any bytes can be read as Latin-1, but text has none of these.
  // biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it looks for
  return text === undefined || /[\0-\x08\x0e-\x1a]/.test(text) ? undefined : text
}

export function charsetOf(contentType: string): string {
  return /;\s*charset="?([\w-]+)/i.exec(contentType)?.[1] ?? 'utf-8'
}

function inCharset(bytes: Uint8Array, charset: string): string | undefined {
  try {
    return new TextDecoder(charset, { fatal: true }).decode(bytes)
  } catch {
    return undefined
  }
}
