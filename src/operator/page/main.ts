import { ApiError, TOKEN } from './api.js'
import { backLink, detailView } from './detail.js'
import { errorBox, field, h } from './dom.js'
import { listView } from './list.js'

const view = document.getElementById('view') as HTMLElement
const signOut = document.getElementById('sign-out') as HTMLElement
let latest = 0

async function render(): Promise<void> {
  const turn = ++latest
  const place = new URLSearchParams(location.hash.slice(1))
  const linked = place.get('token')
  if (linked) {
    sessionStorage.setItem(TOKEN, linked)
    place.delete('token')
    history.replaceState(null, '', `#${place}`)
  }
  const content = await contentFor(place).catch((error: Error) => {
    if (!(error instanceof ApiError && error.code === 'token')) return [backLink(), errorBox(error.message)]
    sessionStorage.removeItem(TOKEN)
    return signIn('That token was not accepted.')
  })
  if (turn !== latest) return
  signOut.hidden = !sessionStorage.getItem(TOKEN)
  view.replaceChildren(...content)
  view.querySelector<HTMLElement>('h1[tabindex], input')?.focus({ preventScroll: true })
  scrollTo(0, 0)
}

async function contentFor(place: URLSearchParams): Promise<Node[]> {
  if (!sessionStorage.getItem(TOKEN)) return signIn('')
  return place.has('key') ? detailView(place, render) : listView(place)
}

function signIn(problem: string): Node[] {
  const token = h('input', {
    type: 'password',
    required: true,
    autocomplete: 'current-password',
    pattern: '\\s*[!-~]+\\s*',
  })
  const form = h(
    'form',
    { className: 'card stack narrow' },
    h('h1', {}, 'Sign in'),
    field('Admin token', token, 'It is UNAVEZ_ADMIN_TOKEN, or where the server said when it started.'),
    errorBox(problem),
    h('button', { className: 'primary' }, 'Open the console'),
  )
  form.onsubmit = (event) => {
    event.preventDefault()
    sessionStorage.setItem(TOKEN, token.value.trim())
    void render()
  }
  return [form]
}

function onKey(event: KeyboardEvent): void {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector('dialog')) return
  const typing = event.target instanceof HTMLInputElement
  const links = [...view.querySelectorAll<HTMLElement>('tbody a')]
  const at = links.indexOf(event.target as HTMLElement)
  let target: HTMLElement | null | undefined
  if (event.key === 'ArrowDown' && (typing || at >= 0)) target = links[at + 1]
  else if (event.key === 'ArrowUp' && at >= 0) target = links[at - 1] ?? document.getElementById('search')
  else if (typing) return
  else if (event.key === 'j') target = links[at + 1]
  else if (event.key === 'k') target = links[at - 1]
  else if (event.key === '/') target = document.getElementById('search')
  else if (event.key === 'Escape') document.getElementById('back')?.click()
  if (!target) return
  event.preventDefault()
  target.focus()
}

signOut.onclick = () => {
  sessionStorage.removeItem(TOKEN)
  void render()
}
addEventListener('hashchange', render)
addEventListener('keydown', onKey)
void render()
