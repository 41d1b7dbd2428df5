/** The groups of fields that dialogs are made of. */

import { session, signedIn } from './api.js'
import { checkField, field, h, redrawing, select } from './dom.js'

/** A group of fields. It reads as its part of a request, or throws what to correct. */
export interface Form {
  readonly fields: readonly Node[]
  read(): object
}

const TYPED_NAME = 'unavez-by'
const WITHOUT_BODY = [204, 205, 304]
const FORMATS = { 'application/json': 'JSON', 'text/plain': 'Text', 'application/xml': 'XML' }

/** Until `closed`, it follows whoever is signed in, since a dialog outlasts a change of token. */
export function signatureForm(closed: AbortSignal, hint = 'What you checked, and where.'): Form {
  const reason = h('textarea', { rows: 2, required: true, maxLength: 1000, autofocus: true })
  const value = localStorage.getItem(TYPED_NAME) ?? ''
  const by = h('input', { required: true, maxLength: 200, value, autocomplete: 'name' })
  const signer = h('div')
  const draw = redrawing<string | undefined>(signer, (name) => [
    name ? h('p', { className: 'soft' }, 'Signed as ', h('b', {}, name), '.') : field('Your name', by),
  ])
  const drawSigner = (): void => draw(signedIn()?.name ?? undefined)
  session.addEventListener('accepted', drawSigner, { signal: closed })
  drawSigner()
  return {
    fields: [field('Reason', reason, `${hint} It stays in the key’s history.`), signer],
    read() {
      const why = { reason: filledIn(reason, 'Write a reason: what you checked, and where.') }
      if (signedIn()?.name) return why
      localStorage.setItem(TYPED_NAME, by.value)
      return { ...why, by: filledIn(by, 'Write your name.') }
    },
  }
}

/** The fields for what an "executed" verdict stores. */
export interface ResultForm extends Form {
  /** What they hold, as a preview shows it. */
  text(): string
}

export function valueForm(source: 'step' | 'work'): ResultForm {
  const value = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  const nothing = h('input', { type: 'checkbox' })
  nothing.onchange = () => {
    value.disabled = nothing.checked
  }
  const hint = `What the ${source} would have returned, as JSON, with every member that later code reads.`
  return {
    fields: [field('Value', value, hint), checkField(nothing, `This ${source} returns nothing.`)],
    read: () => (nothing.checked ? { response: { status: 204 } } : { value: value.value }),
    text: () => (nothing.checked ? 'No value' : value.value),
  }
}

export function responseForm(hint = 'What the caller should have got.'): ResultForm {
  const status = h('input', { type: 'number', min: '200', max: '599', value: '201', required: true })
  const format = select(FORMATS)
  const body = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  const isMeant = h('input', { type: 'checkbox' })
  const question = checkField(
    isMeant,
    'This status tells the caller that its request failed, so it may pay again under a new key. Store it all the same.',
  )
  question.classList.add('callout')
  question.hidden = true
  // An empty body or an error would be replayed for good, so it must be meant.
  status.oninput = () => {
    question.hidden = !(status.valueAsNumber >= 400)
    isMeant.checked = false
    body.disabled = format.disabled = WITHOUT_BODY.includes(status.valueAsNumber)
  }
  return {
    fields: [
      h('div', { className: 'pair' }, field('Status', status), field('Format', format)),
      question,
      field('Response body', body, hint),
    ],
    text: () => (body.disabled ? status.value : `${status.value}\ncontent-type: ${format.value}\n\n${body.value}`),
    read() {
      if (!question.hidden && !isMeant.checked) {
        isMeant.focus()
        throw new Error(`Status ${status.value} is an error. Give the status of a success, or tick the box.`)
      }
      if (body.disabled) return { response: { status: status.valueAsNumber } }
      filledIn(body, 'The body is blank. Write what the caller should have got, or give status 204 for no body.')
      if (format.value === 'application/json') checkJson(body)
      const headers = { 'content-type': `${format.value}; charset=utf-8` }
      return { response: { status: status.valueAsNumber, headers, body: body.value } }
    },
  }
}

export function newIdField(box: HTMLInputElement): HTMLElement {
  return checkField(
    box,
    'Use a new id, because the provider remembers a failure under the old one. It can then no longer deduplicate.',
  )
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
