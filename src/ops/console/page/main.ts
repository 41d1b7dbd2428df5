/** Shows the view that the address names, to whoever has a token. */

import { keyView } from './key/view.js'
import { type Operator, signedIn, token, useToken } from './kit/api.js'
import { closeDialogs } from './kit/dialog.js'
import { byId, errorBox, field, fill, h } from './kit/dom.js'
import { stopWatching, type View, watch } from './kit/live.js'
import { ListView } from './list/view.js'
import { reportView } from './report.js'

function navigate(): void {
  stopWatching()
  closeDialogs()
  const place = new URLSearchParams(location.hash.slice(1))
  if (place.has('token')) {
    useToken(place.get('token'))
    place.delete('token')
    history.replaceState(null, '', `#${place}`)
  }
  if (token() === null) return askForToken('')

  const view = viewOf(place)
  const isReport = place.get('view') === 'report'
  byId('to-keys').ariaCurrent = isReport ? null : 'page'
  byId('to-report').ariaCurrent = isReport ? 'page' : null
  show(view.title, view.nodes)
  watch(view, { onOperator, onBadToken })
}

function viewOf(place: URLSearchParams): View {
  if (place.get('view') === 'report') return reportView(place)
  const [tenant, key] = [place.get('tenant'), place.get('key')]
  return tenant && key ? keyView({ tenant, key }) : new ListView(place)
}

function show(title: string, nodes: readonly Node[]): void {
  document.title = `${title} · unavez console`
  byId('sections').hidden = byId('account').hidden = token() === null
  fill(byId('view'), ...nodes)
  scrollTo(0, 0)
  byId('view').querySelector<HTMLElement>('h1[tabindex], input')?.focus({ preventScroll: true })
}

function askForToken(problem: string): void {
  stopWatching()
  useToken(null)
  fill(byId('operator'))
  const form = signInForm(problem, (given) => {
    useToken(given)
    navigate()
  })
  show('Sign in', [form])
}

function onOperator({ name, readOnly }: Operator): void {
  fill(byId('operator'), name && h('bdi', {}, name), readOnly && h('span', { className: 'badge' }, 'read-only'))
}

function onBadToken(): void {
  const what = signedIn() ? 'Your token is no longer accepted.' : 'That token was not accepted.'
  askForToken(`${what} It may have been changed, and a server that is given none makes a new one at each start.`)
}

function signInForm(problem: string, onToken: (token: string) => void): HTMLElement {
  const token = h('input', { type: 'password', required: true, autocomplete: 'current-password' })
  const form = h(
    'form',
    { className: 'card stack narrow' },
    h('h1', {}, 'Sign in'),
    field('Admin token', token, 'Your own, or UNAVEZ_ADMIN_TOKEN, or the one that the server named when it started.'),
    errorBox(problem),
    h('button', { className: 'primary' }, 'Open the console'),
  )
  form.onsubmit = (event) => {
    event.preventDefault()
    onToken(token.value)
  }
  return form
}

/** The keyboard: `/` to search, `j`, `k` and the arrows to move, `x` to select, and Esc to go back. */
function onShortcut(event: KeyboardEvent): void {
  const from = event.target as HTMLElement
  if (
    event.ctrlKey ||
    event.metaKey ||
    event.altKey ||
    from.closest('dialog') ||
    document.querySelector('dialog[open]')
  )
    return
  const search = document.getElementById('search')
  const links = [...document.querySelectorAll<HTMLElement>('main tbody a')]
  const row = from.closest('tbody tr')
  const at = links.findIndex((link) => row?.contains(link))
  let target: HTMLElement | null | undefined
  if (event.key === 'ArrowDown' && (from === search || row)) target = links[at + 1]
  else if (event.key === 'ArrowUp' && row) target = links[at - 1] ?? search
  else if (from.matches('input:not([type=checkbox]), select')) return
  else if (event.key === 'j') target = links[at + 1]
  else if (event.key === 'k') target = links[at - 1]
  else if (event.key === '/') target = search
  else if (event.key === 'x') row?.querySelector('input')?.click()
  else if (event.key === 'Escape') document.getElementById('back')?.click()
  if (!target) return
  event.preventDefault()
  target.focus()
}

// The list finds its own place again, once its rows are there.
history.scrollRestoration = 'manual'
byId('sign-out').onclick = () => askForToken('')
addEventListener('hashchange', navigate)
addEventListener('keydown', onShortcut)
navigate()
