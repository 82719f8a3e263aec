! A wave on a square membrane with fixed edges, by leapfrog steps. The fields are a module's
! allocatables, and stay on the device while procedures work on them as assumed-shape arrays.
! Prints the microseconds that the time loop took, transfers included. SCALE=n divides the work by n.
module membrane
  implicit none
  ! The square of the distance that the wave moves in a step, in cells.
  real(8), parameter :: courant = 0.25d0
  real(8), allocatable :: even(:, :), odd(:, :)
contains
  ! Replaces the step before `now` by the step after it.
  subroutine advance(now, other)
    real(8), intent(in) :: now(:, :)
    real(8), intent(inout) :: other(:, :)
    integer :: i, j
    !$omp target teams distribute parallel do collapse(2)
    do j = 2, size(now, 2) - 1
      do i = 2, size(now, 1) - 1
        other(i, j) = 2 * now(i, j) - other(i, j) + courant * &
                      (now(i - 1, j) + now(i + 1, j) + now(i, j - 1) + now(i, j + 1) - 4 * now(i, j))
      end do
    end do
  end subroutine

  ! `steps` is even, so the result lands in `even`.
  subroutine simulate(steps)
    integer, intent(in) :: steps
    integer :: step
    !$omp target data map(tofrom: even) map(to: odd)
    do step = 1, steps / 2
      call advance(even, odd)
      call advance(odd, even)
    end do
    !$omp end target data
  end subroutine
end module

program fortran_wave
  use membrane
  use omp_lib
  implicit none
  real(8), parameter :: pi = acos(-1d0)
  real(8), allocatable :: mode(:, :)
  real(8) :: turn, took
  character(16) :: text
  integer :: scale = 1, status, n, steps, i, j
  logical :: on_host

  call get_environment_variable('SCALE', text, status=status)
  if (status == 0) read (text, *) scale
  if (scale < 1) error stop 'SCALE must be a positive integer'
  n = max(4, int(512 / real(scale)**(1.0 / 3)))
  steps = 2 * max(1, int(2000 / real(scale)**(2.0 / 3)))

  ! The lowest mode keeps its shape, and its phase turns by a known angle in each step.
  mode = reshape([((sin(pi * i / n) * sin(pi * j / n), i=0, n), j=0, n)], [n + 1, n + 1])
  turn = 2 * asin(sqrt(2 * courant) * sin(pi / (2 * n)))
  even = mode
  odd = mode * cos(turn)

  ! This also keeps the driver's start-up out of the timing.
  on_host = .true.
  !$omp target map(from: on_host)
  on_host = omp_is_initial_device()
  !$omp end target
  if (on_host) error stop 'no offload device is available'

  took = omp_get_wtime()
  call simulate(steps)
  took = omp_get_wtime() - took
  if (.not. all(abs(even - mode * cos(steps * turn)) < 1d-9)) error stop 'wrong displacement'
  print '(a,i0)', 'fortran_wave ', nint(took * 1d6, 8)
end program
