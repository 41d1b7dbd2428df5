import { isJson, textOf } from '../../fingerprint/json-text.js'
import { FORM, isJsonType, mediaTypeOf } from '../../fingerprint/request.js'
import type { ResponseHeaders, ResponseInput } from '../../http/response.js'

const WITHOUT_BODY = [204, 205, 304]

/** A response that a person typed or saved. It will be replayed for good, so a doubtful one is refused. */
export function typedResponse(status: number, headers: ResponseHeaders, body: Uint8Array): ResponseInput {
  const header = (name: string): string | undefined =>
    Object.entries(headers)
      .find(([given]) => given.toLowerCase() === name)?.[1]
      .toString()
      .trim()
  const text = textOf(body)

  if (text?.trim() === '') {
    if (WITHOUT_BODY.includes(status) || header('content-length') === '0') return { status, headers }
    throw new RangeError('The body is blank: write what the caller should have got, or give status 204 for no body')
  }
  if (WITHOUT_BODY.includes(status)) {
    throw new RangeError(`A response with status ${status} has no body: leave the body empty, or give another status`)
  }

  const isUtf8 = text !== undefined && !text.includes('\0')
  if ((header('content-encoding') ?? 'identity') !== 'identity') {
    if (isUtf8) throw new RangeError('The body is not compressed: leave out the Content-Encoding header')
    return { status, headers, body }
  }

  const contentType = header('content-type')
  if (contentType !== undefined && !promisesUtf8(contentType)) return { status, headers, body }
  if (!isUtf8) {
    throw new RangeError(`The body is not UTF-8: save it as UTF-8${contentType ? '' : ', or give its Content-Type'}`)
  }

  if (contentType !== undefined) {
    if (isJsonType(mediaTypeOf(contentType)) && !isJson(text)) {
      throw new RangeError('The Content-Type says JSON, but the body is not valid JSON: correct it')
    }
    return { status, headers, body: text }
  }
  if (/^\s*[{[]/.test(text) && !isJson(text)) {
    throw new RangeError('The body starts like JSON but is not valid JSON: correct it, or give its Content-Type')
  }
  const type = isJson(text) ? 'application/json' : 'text/plain'
  return { status, headers: { ...headers, 'content-type': `${type}; charset=utf-8` }, body: text }
}

/** Callers read JSON as UTF-8 whatever its charset says. Other text is UTF-8 unless it names another. */
function promisesUtf8(contentType: string): boolean {
  const type = mediaTypeOf(contentType)
  if (isJsonType(type)) return true
  const charset = /;\s*charset="?([\w-]+)/i.exec(contentType)?.[1] ?? 'utf-8'
  return /^utf-?8$/i.test(charset) && (type.startsWith('text/') || type === FORM)
}
