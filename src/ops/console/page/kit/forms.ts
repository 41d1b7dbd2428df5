/** The groups of fields that dialogs are made of. Each reads as its part of a request, or throws what to correct. */
import { checkField, field, h, select } from './dom.js'
import { signedIn } from './session.js'

export interface Form {
  readonly fields: readonly Node[]
  read(): object
}

const TYPED_NAME = 'unavez-by'
const WITHOUT_BODY = [204, 205, 304]
const FORMATS = { 'application/json': 'JSON', 'text/plain': 'Text', 'application/xml': 'XML' }

export function signatureForm(): Form {
  const reason = h('textarea', { rows: 2, required: true, maxLength: 1000, autofocus: true })
  const reasonField = field('Reason', reason, 'What you checked, and where. It stays in the key’s history.')
  const readReason = (): string => filledIn(reason, 'Write a reason: what you checked, and where.')
  const name = signedIn()?.name
  if (name) {
    const signed = h('p', { className: 'soft' }, 'Signed as ', h('b', {}, name), '.')
    return { fields: [reasonField, signed], read: () => ({ reason: readReason() }) }
  }
  const value = localStorage.getItem(TYPED_NAME) ?? ''
  const by = h('input', { required: true, maxLength: 200, value, autocomplete: 'name' })
  return {
    fields: [reasonField, field('Your name', by)],
    read() {
      localStorage.setItem(TYPED_NAME, by.value)
      return { reason: readReason(), by: filledIn(by, 'Write your name.') }
    },
  }
}

export function valueForm(source: 'step' | 'work'): Form {
  const value = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  const nothing = h('input', { type: 'checkbox' })
  nothing.onchange = () => {
    value.disabled = nothing.checked
  }
  const hint = `What the ${source} would have returned, as JSON, with every member that later code reads.`
  return {
    fields: [field('Value', value, hint), checkField(nothing, `This ${source} returns nothing.`)],
    read: () => (nothing.checked ? { response: { status: 204 } } : { value: value.value }),
  }
}

export function responseForm(hint = 'What the caller should have got.'): Form {
  const status = h('input', { type: 'number', min: '200', max: '599', value: '201', required: true })
  const format = select(FORMATS)
  const body = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  // An empty body would be replayed for good, so it must be meant.
  status.oninput = () => {
    body.disabled = format.disabled = WITHOUT_BODY.includes(status.valueAsNumber)
  }
  return {
    fields: [
      h('div', { className: 'pair' }, field('Status', status), field('Format', format)),
      field('Response body', body, hint),
    ],
    read() {
      if (body.disabled) return { response: { status: status.valueAsNumber } }
      filledIn(body, 'The body is blank. Write what the caller should have got, or give status 204 for no body.')
      if (format.value === 'application/json') checkJson(body)
      const headers = { 'content-type': `${format.value}; charset=utf-8` }
      return { response: { status: status.valueAsNumber, headers, body: body.value } }
    },
  }
}

function filledIn(input: HTMLInputElement | HTMLTextAreaElement, advice: string): string {
  if (input.value.trim() !== '') return input.value
  input.focus()
  throw new Error(advice)
}

function checkJson(body: HTMLTextAreaElement): void {
  try {
    // The server drops a byte order mark that was pasted along.
    JSON.parse(body.value.replace(/^\ufeff/, ''))
  } catch (error) {
    const place = /line \d+ column \d+/.exec((error as Error).message)?.[0]
    body.focus()
    throw new Error(`The body is not valid JSON${place ? `, at ${place}` : ''}. Correct it, or choose another format.`)
  }
}
